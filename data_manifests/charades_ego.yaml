title: Charades-Ego cross-view retrieval
source: Sigurdsson et al.; features by Xu et al. 2024
licence: the terms of Charades-Ego
items: 145
files:
  - name: charades_video_retrieval.json
    alternatives: [CharadesEgo_v1_test.csv]
    repo: Jazzcharles/Egoinstructor_downstream_metadata
  - name: charadesego_videomae_L14_feature_fps8.tar.gz
    content: features
    repo: Jazzcharles/charadesego_videomae_L14_feature_fps8
    megabytes: 325
  - name: charadesego_internvideo_MM_L14_features_fps8.tar.gz
    content: features
    repo: Jazzcharles/charadesego_internvideo_MM_L14_features_fps8
    megabytes: 651
