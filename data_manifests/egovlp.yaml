title: EgoVLP's embeddings of 2,036 EPIC-KITCHENS-100 clips
source: EgoVLP (Lin et al.), run zero-shot in https://github.com/LTancock/EgoVLP
licence: MIT, as that repository's README says; CC BY-NC 4.0 for the annotations
needs: [ek100_annotations]
files:
  - name: 4P.csv
    url: https://raw.githubusercontent.com/LTancock/EgoVLP/14a2927f0d57b43659a0ebd28566713084873983/dataset/epic-kitchens/epic-kitchens-100-annotations-master/retrieval_annotations/4P.csv
    megabytes: 0.25
    sha256: 6cc766ebbe4ca11073a8af8b0e7e57d245645392179c41eb970e8a33db6a043a
  - name: video_default.npy
    content: features
    url: https://raw.githubusercontent.com/LTancock/EgoVLP/14a2927f0d57b43659a0ebd28566713084873983/UMAP/zero/video_default.npy
    megabytes: 2.08
    sha256: 78977eb44309ec08b6c35bfc78a9d57c9849c5f25ab92df3dbd19cc7446fc914
  - name: text_default.npy
    content: features
    url: https://raw.githubusercontent.com/LTancock/EgoVLP/14a2927f0d57b43659a0ebd28566713084873983/UMAP/zero/text_default.npy
    megabytes: 2.08
    sha256: e98d9059993bfceecca73c8bbd1c1e27d94b265bac6ac531dea26c02f521948e
  - name: text_C_C_VBZ.npy
    content: features
    url: https://raw.githubusercontent.com/LTancock/EgoVLP/14a2927f0d57b43659a0ebd28566713084873983/UMAP/zero/text_%23C_C_VBZ.npy
    megabytes: 2.08
    sha256: 332890a6b82aee98d692e87eb5b5079df02b8a7e36378470b5c0abfb4b6a9b8e
