title: YouCook2 clip retrieval
source: Zhou et al.
licence: the terms of YouCook2
items: 3350
needs: [youcook2_features]
files:
  - name: youcook_validation_clip.json
    alternatives: [validation_youcook.csv]
    repo: Jazzcharles/Egoinstructor_downstream_metadata
