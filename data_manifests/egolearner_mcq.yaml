title: EgoLearner cross-view multiple choice
source: Xu et al. 2024
licence: the terms of EgoExoLearn
items: 1951
needs: [egolearner_features]
files:
  - name: egolearn_mcq_validation.json
    alternatives: [association_val_hard.json]
    repo: Jazzcharles/Egoinstructor_downstream_metadata
