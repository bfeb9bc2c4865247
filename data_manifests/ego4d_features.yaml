title: VideoMAE features of Ego4D
source: Grauman et al.; features by Xu et al. 2024
licence: the Ego4D licence agreement, which you sign at https://ego4d-data.org
files:
  - name: ego4d_videomae_L14_feature_fps8
    content: features
    repo: Jazzcharles/ego4d_videomae_L14_feature_fps8
    whole_repo: true
