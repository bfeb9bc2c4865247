title: The video encoders that made the authors' features
source: Xu et al. 2024 for ego video; InternVideo (Wang et al.) for exo video
licence: see each model's page
files:
  - name: videomae_L14_checkpoint_best.pth
    content: weights
    repo: Jazzcharles/EgoInstructor-ModelZoo
    repo_type: model
    megabytes: 5100
  - name: InternVideo-MM-L-14.ckpt
    content: weights
    repo: OpenGVLab/InternVideo1.0
    repo_type: model
    megabytes: 2470
