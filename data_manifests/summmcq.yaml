title: SummMCQ
source: Ego4D summaries; questions released by Xu et al. 2024
licence: the Ego4D licence agreement
items: 1614
needs: [ego4d_features]
files:
  - name: ego4d_val_summarization_mcq.json
    alternatives: [summarymcq_full.json]
    repo: Jazzcharles/Egoinstructor_downstream_metadata
