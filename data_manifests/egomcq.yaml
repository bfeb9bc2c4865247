title: EgoMCQ
source: Lin et al., https://github.com/showlab/EgoVLP
licence: the Ego4D licence agreement
items: 39751
needs: [ego4d_features]
files:
  - name: egomcq.json
    manual: >-
      Download egomcq.json by hand from the EgoMCQ link in the README of
      https://github.com/showlab/EgoVLP, and put it anywhere in that directory.
