title: Features of EgoLearner
source: Huang et al.; features by Xu et al. 2024
licence: the terms of EgoExoLearn
files:
  - name: egolearn_videomae_L14_feature_fps8.tar.gz
    content: features
    repo: Jazzcharles/egolearn_videomae_internvideo_features
    megabytes: 368
  - name: egolearn_exo_internvideo_MM_L14_features.tar.gz
    content: features
    repo: Jazzcharles/egolearn_videomae_internvideo_features
    megabytes: 174
