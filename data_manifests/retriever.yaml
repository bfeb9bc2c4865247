title: The authors' retriever
source: Xu et al. 2024, https://github.com/Jazzcharles/Egoinstructor
licence: MIT for the authors' code; see the model's page for its weights
files:
  - name: retrieval_checkpoint_best.pt
    content: weights
    repo: Jazzcharles/EgoInstructor-ModelZoo
    repo_type: model
    megabytes: 1830
  - name: tokenizer.json  # CLIP's
    content: weights
    folder: xclip-base-patch32
    repo: microsoft/xclip-base-patch32
    repo_type: model
    revision: a2e27a78a2b5d802e894b8a1ef14f3a8ce490963
    megabytes: 2.22
    sha256: a75dc79c6ec004a7e2d346c20e0af8d29aa2b251ea356964718aef8b8f052e80
