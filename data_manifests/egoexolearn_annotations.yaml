title: EgoExoLearn's association questions and narrations
source: Huang et al., https://github.com/OpenGVLab/EgoExoLearn
licence: the terms of EgoExoLearn
files:
  - name: association_val_hard.json
    url: https://raw.githubusercontent.com/OpenGVLab/EgoExoLearn/e1f11b1ab1e9735634bfe5b457de1d8ff379e4a6/association_benchmark/annotations/association_val_hard.json
    megabytes: 18.5
    sha256: e16caacbeb192c8171b14e45cde0777c18a14076e820a39465f0b26130c2c336
  - name: fine_annotation_trainvaltest_en.csv
    url: https://raw.githubusercontent.com/OpenGVLab/EgoExoLearn/e1f11b1ab1e9735634bfe5b457de1d8ff379e4a6/annotations/fine_annotation_trainvaltest_en.csv
    megabytes: 24.2
    sha256: bb1d585d5d165f3d87173f7370934ae1811cd8701e69d0eb6afed75b183585ae
