title: HierVL's summary questions on Ego4D
source: Ashutosh et al., https://github.com/facebookresearch/HierVL
licence: CC BY-NC, and the Ego4D licence agreement
files:
  - name: summarymcq_full.json
    url: https://raw.githubusercontent.com/facebookresearch/HierVL/998a8527ed6a3306e031ee73ed81978db6e99861/data/summarymcq_full.json
