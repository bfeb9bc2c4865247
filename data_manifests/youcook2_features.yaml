title: InternVideo features of YouCook2
source: Zhou et al.; features by Xu et al. 2024
licence: the terms of YouCook2
files:
  - name: youcook2_internvideo_MM_L14_features_fps8.tar.gz
    content: features
    repo: Jazzcharles/youcook2_internvideo_MM_L14_features_fps8
    megabytes: 385
