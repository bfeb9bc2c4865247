version: 1
description: >-
  The authors' release and checkpoints. Whatever is on disk runs, and the rest is listed under
  "Left out" with the command that gets it.
release: [ek100_mir, egomcq, summmcq, youcook2_clip, youcook2_video, charades_ego, egolearner_mcq,
          ego4d_cooking, egolearner_captions]
models:
  chance:
  ridge:
  nearest:
  lda:
  EgoInstructor:
    model: retrieval_checkpoint_best.pt
    benchmarks: [ek100_mir, egomcq, summmcq, youcook2_clip, youcook2_video, charades_ego,
                 egolearner_mcq]
  EgoInstructor 4-shot:
    model: egoinstructor_captioner_4shot.pt
    benchmarks: [ego4d_cooking]
  EgoInstructor 2-shot:
    model: egoinstructor_captioner_2shot.pt
    benchmarks: [ego4d_cooking]
  captions from a file:
    predictions: "{benchmark}_predictions.json"
    benchmarks: [ego4d_cooking, egolearner_captions]
  authors' captioner:
    predictions: results.txt
    benchmarks: [ego4d_cooking]
retriever: {precision: auto}  # bfloat16 on a GPU that supports it
captioner: {precision: auto, seed_count: 1}

# These train at the paper's size, so they run only once `egokit data fetch training` is complete.
notebooks:
  method/retriever:
  method/captioner:
  ablations/table2:
  ablations/table3:
  ablations/table4:  # The rows of these checkpoints need no training, and run without it.
    checkpoints: [egoinstructor_captioner_2shot.pt, egoinstructor_captioner_4shot.pt]
  ablations/table5:
  ablations/samples: {model: retrieval_checkpoint_best.pt, samples: [1, 4, 16, 32]}
