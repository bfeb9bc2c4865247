version: 1
clips:
  ego: {table: ego.csv, features: ego.npy, view: ego}
  exo: {table: exo.csv, features: exo.npy, view: exo}
benchmarks:
  ranks: {kind: ranking, clips: ego, relevance: same_text}
  words: {kind: captioning, clips: ego, captioner: {shots: 2}}
models:
  ridge:
  neighbour: {model: nearest, samples: 1, benchmarks: [words]}
retriever: {text: null, width: 8, text_width: 8, heads: 2, layers: 1, embedding: 8, epochs: 8,
            batch_size: 32, rate: 0.01}
captioner: {language_model: null, width: 8, resampler_layers: 1, queries: 2, heads: 2, expansion: 1,
            epochs: 12, batch_size: 16, rate: 0.02, train_shots: [0, 2]}
