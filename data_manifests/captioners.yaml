title: The authors' two captioners, with their base model and tokenizer
source: Xu et al. 2024, https://github.com/Jazzcharles/Egoinstructor; the base is Otter (Li et al.)
licence: MIT for the authors' code; see each model's page for its weights
files:
  - name: tokenizer.json
    content: weights
    folder: gpt-neox-20b
    repo: EleutherAI/gpt-neox-20b
    repo_type: model
  - name: OTTER-MPT1B-RPJama-Init
    content: weights
    repo: luodian/OTTER-MPT1B-RPJama-Init
    repo_type: model
    revision: 74490d8a17c2db46290a19b33229c7a2c62a8528
    whole_repo: true
    megabytes: 10200
  - name: egoinstructor_captioner_4shot.pt
    content: weights
    repo: Jazzcharles/EgoInstructor-ModelZoo
    repo_type: model
    megabytes: 4190
  - name: egoinstructor_captioner_2shot.pt
    content: weights
    repo: Jazzcharles/EgoInstructor-ModelZoo
    repo_type: model
    megabytes: 4190
also_needs: >-
  On ego4d_cooking these captioners read videos, which egokit cannot fetch. Sign the licence at
  https://ego4d-data.org and download the Ego4D videos that E4DOL_crossview_val_instructions.json
  names, as VIDEO_ID.mp4 or as the authors' 300-second chunks, VIDEO_ID/0000.mp4 and so on. Its exo
  videos are HowTo100M's, https://www.di.ens.fr/willow/research/howto100m, as YOUTUBE_ID.mp4. Put
  or link them anywhere under the data directory.
