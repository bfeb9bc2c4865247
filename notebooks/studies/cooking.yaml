# Real clips of both views. To study your own, copy this file and change the names.
version: 1
description: >-
  Egocentric steps from CaptainCook4D (Peddi et al.) and exocentric ones from YouCook2 (Zhou et
  al.), with one frozen vector a clip.
seeds: [0, 1, 2]

clips:
  ego: {table: ego.csv, features: ego.npy, view: ego, encoder: EgoVLP}
  exo: {table: exo.csv, features: exo.npy, view: exo, encoder: google/siglip-base-patch16-224}

benchmarks:
  cooking_ego:
    title: Egocentric step retrieval
    kind: ranking
    clips: ego
    relevance: same_text
  cooking_exo:
    title: Exocentric step retrieval
    kind: ranking
    clips: exo
    relevance: same_text
  cooking_captions:
    title: Egocentric captions
    kind: captioning
    clips: ego
  cooking_unseen_captions:
    title: Egocentric captions of unseen recipes
    kind: captioning
    clips: ego
    unseen:
      test: [Blender Banana Pancakes, Caprese Bruschetta, Dressed Up Meatballs,
             Microwave Mug Pizza, Ramen, Spicy Tuna Avocado Wraps]
      val: [Breakfast Burritos, Cucumber Raita, Mug Cake, Sauted Mushrooms]
    # The linear classifier generalises to unseen recipes better than a trained network.
    captioner: {retriever: bayes, train_references: mined}

  cooking_cross_view:
    title: Cross-view step retrieval
    kind: ranking
    clips: ego
    against: exo
    relevance: graded

models:
  chance:
  ridge:
  nearest:
  lda:
  bayes:
  lda (video context):
    {model: lda, settings: {context: video}, benchmarks: &steps [cooking_ego, cooking_captions]}
  bayes (video context):
    {model: bayes, settings: {context: video}, benchmarks: *steps}
  SigLIP zero-shot:
    model: google/siglip-base-patch16-224
    benchmarks: [cooking_exo]
  MLP floor:
    model: mlp
    benchmarks: [cooking_ego]
  retriever:
    benchmarks: &retrieval [cooking_ego, cooking_exo, cooking_cross_view]
  hybrid:
    benchmarks: *retrieval
  hybrid (video context):
    {model: hybrid, settings: {context: video}, benchmarks: [cooking_ego]}
  MLP's best ego caption:
    model: copy
    settings: {retriever: mlp, video_weight: 0, bank: ego, shots: 1}
    benchmarks: &captions [cooking_captions, cooking_unseen_captions]
  MLP's best exo caption:
    model: copy
    settings: {retriever: mlp, video_weight: 0, bank: exo, shots: 1}
    benchmarks: *captions
  random exo caption:
    {model: copy, settings: {references: random, shots: 1}, benchmarks: *captions}
  oracle's exo caption:
    {model: copy, settings: {references: oracle, retriever: mlp, shots: 1}, benchmarks: *captions}
  top reference, ego bank:
    {model: copy, settings: {bank: ego, shots: 1}, benchmarks: *captions}
  consensus, ego bank:
    {model: consensus, settings: {bank: ego, shots: 8}, benchmarks: *captions}
  captioner, no references:
    {model: captioner, settings: {references: none, shots: 0}, benchmarks: *captions}
  captioner, exo bank:
    {model: captioner, settings: {bank: exo}, benchmarks: *captions}
  captioner, ego bank:
    {model: captioner, settings: {bank: ego}, benchmarks: *captions}
  captioner, ego bank, reranked:
    {model: captioner, settings: {bank: ego, rerank: true}, benchmarks: *captions}
  captioner, ego bank, reranked (video context):
    model: captioner
    settings: {bank: ego, rerank: true, context: video}
    benchmarks: [cooking_captions]

refiner: HuggingFaceTB/SmolLM2-1.7B-Instruct
retriever:
  text: google/siglip-base-patch16-224
  frozen_text: true
  zero_shot: 100  # The exo features are SigLIP's own.
  loss: InfoNCE
  by_scenario: false  # The two views share almost no recipe.
  width: 256
  layers: 1
  samples: 1
  dropout: 0.3
  epochs: 20
  batch_size: 256
  rate: 0.003
captioner:
  seed_count: 1  # Its intervals therefore exclude training variance.
  language_model: EleutherAI/pythia-70m
  vocabulary: training
  samples: 1
  width: 128
  resampler_layers: 1
  queries: 4
  heads: 4
  every: 2
  expansion: 1
  dropout: 0.1
  train_banks: [exo, ego]
  train_references: retrieved
  train_retriever: hybrid
  retriever: hybrid
  train_shots: [0, 0, 0, 0, 0, 1, 2, 4, 8]  # Batches without references are the cheapest.
  epochs: 4
  batch_size: 16
  rate: 0.0015
  max_tokens: 40
  video_weight: 0  # A reference is found by its text alone.

notebooks:
  method/refinement:
  method/pairing:
  method/retriever:
  method/captioner: {targets: *captions}
  # Raw, refined and human text on the same exo clips, with no help from SigLIP's own similarity.
  ablations/table2: {changes: {same_clips: true, zero_shot: 0}, human: true, soft: true}
  ablations/table3: {changes: {same_clips: true, zero_shot: 0}}
  ablations/table4: {target: cooking_captions, banks: [exo, ego], floor: true}
  ablations/table5: {target: cooking_unseen_captions, banks: [exo, ego], floor: true}
  ablations/references: {target: cooking_captions, bank: ego}
  ablations/beyond: {target: cooking_captions, banks: [exo, ego], split: val}
  ablations/context: {targets: *steps}
