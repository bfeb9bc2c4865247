title: EgoLearner captions
source: Xu et al. 2024
licence: the terms of EgoExoLearn
items: 1089
needs: [egoexolearn_annotations, egolearner_features]
files:
  - name: egolearner_captions_instructions.json
    alternatives: [egolearner_captions.csv, fine_annotation_trainvaltest_en.csv]
    manual: >-
      The authors have not released this split. Supply it in the format of ego4d_cooking, with
      egolearner_captions_config.json, or get a substitute with:
      egokit data fetch egoexolearn_annotations
