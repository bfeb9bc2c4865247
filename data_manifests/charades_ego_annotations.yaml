title: Charades-Ego's test annotations
source: Sigurdsson et al., https://prior.allenai.org/projects/charades-ego
licence: the terms of Charades-Ego
files:
  - name: CharadesEgo_v1_test.csv
    manual: >-
      Download the annotations from https://prior.allenai.org/projects/charades-ego, and unpack
      them anywhere in that directory.
