title: YouCook2 video retrieval
source: Zhou et al.
licence: the terms of YouCook2
items: 436
needs: [youcook2_features]
files:
  - name: youcook_validation_video.json
    alternatives: [validation_youcook.csv]
    repo: Jazzcharles/Egoinstructor_downstream_metadata
