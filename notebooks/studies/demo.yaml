version: 1
description: >-
  The whole pipeline on a small synthetic release, offline and seeded.
synthetic: true
seeds: [0, 1, 2]
release: [ek100_mir, egomcq, summmcq, youcook2_clip, youcook2_video, charades_ego, egolearner_mcq,
          ego4d_cooking, egolearner_captions]
models:
  chance:
  ridge:
  nearest:
  lda:
  retriever:
    benchmarks: [ek100_mir, egomcq, summmcq, youcook2_clip, youcook2_video, charades_ego,
                 egolearner_mcq]
  captioner:
    benchmarks: [ego4d_cooking, egolearner_captions]

taxonomy: [narration_verb_taxonomy.csv, narration_noun_taxonomy.csv]
retriever: {text: null, width: 32, layers: 1, heads: 2, text_width: 32, embedding: 32,
            epochs: 5, batch_size: 128, rate: 0.01}
captioner: {language_model: null, width: 32, resampler_layers: 1, queries: 2, heads: 2,
            expansion: 1, epochs: 4, rate: 0.01, max_tokens: 12}
feature_sets:
  noisier encoder:
    epic_kitchen_videomae_L14_feature_fps8: epic_kitchen_videomae_L14_feature_fps8_weak
    ego4d_videomae_L14_feature_fps8: ego4d_videomae_L14_feature_fps8_weak
    howto100m_internvideo_features: howto100m_internvideo_features_weak
    youcook2_internvideo_MM_L14_features_fps8: youcook2_internvideo_MM_L14_features_fps8_weak
    charadesego_videomae_L14_feature_fps8: charadesego_videomae_L14_feature_fps8_weak
    charadesego_internvideo_MM_L14_features_fps8: charadesego_internvideo_MM_L14_features_fps8_weak
    egolearn_videomae_L14_feature_fps8: egolearn_videomae_L14_feature_fps8_weak
    egolearn_exo_internvideo_MM_L14_features: egolearn_exo_internvideo_MM_L14_features_weak

notebooks:
  method/refinement:
  method/pairing:
  method/intervals:
  method/retriever:
  method/captioner:
  ablations/table2:
  ablations/table3:
  ablations/table4:
  ablations/table5:
  ablations/references:
  ablations/beyond:
  ablations/controls:
  ablations/context:
  ablations/samples:
  ablations/index:
  ablations/vlm: {model_settings: {seed_count: 1}}
