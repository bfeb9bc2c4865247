title: EPIC-KITCHENS-100 multi-instance retrieval
source: Damen et al.; features by Xu et al. 2024
licence: CC BY-NC 4.0
items: 9668
needs: [ek100_annotations]
files:
  - name: epic_kitchen_videomae_L14_feature_fps8.tar.gz
    content: features
    repo: Jazzcharles/epic_kitchen_videomae_L14_feature_fps8
    megabytes: 509
