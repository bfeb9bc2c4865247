title: The authors' training pairs
source: Xu et al. 2024
licence: the Ego4D licence agreement and the terms of HowTo100M
needs: [ego4d_features]
files:
  - name: ego4d_train_pair_howto100m.json
    repo: Jazzcharles/ego4d_train_pair_howto100m
  - name: htm_llama3_refined.json
    repo: Jazzcharles/HowTo100M_llama3_refined_caption
  - name: E4DOL_crossview_train_instructions.json
    repo: Jazzcharles/Egoinstructor_downstream_metadata
  - name: E4DOL_crossview_train_config.json
    repo: Jazzcharles/Egoinstructor_downstream_metadata
  - name: howto100m_internvideo_features
    content: features
    manual: >-
      Download the InternVideo features of HowTo100M as
      https://github.com/TengdaHan/TemporalAlignNet describes, and put or link them there in a
      directory named howto100m_internvideo_features.
