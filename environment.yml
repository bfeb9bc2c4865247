# conda env create -f environment.yml, from this directory. The versions are in constraints.txt.
# faiss-gpu also runs without a GPU. Where it has no wheel, as on macOS, faiss-cpu takes its place.
name: egokit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[gpu,lab]
