site_name: conjmc
site_description: Exact posteriors for ordinary PyMC models
site_dir: build/site
use_directory_urls: false # so that the pages open from the folder
theme:
  name: mkdocs
  color_mode: auto
  user_color_mode_toggle: true
  highlightjs: false
extra_css: [style.css]
exclude_docs: |
  /templates/
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - Guides:
      - Getting started: index.md
      - Will my model be fast?: speed.md
      - Libraries and the whole workflow: workflow.md
      - Models with a link: links.md
      - Mixtures and latent classes: mixtures.md
      - An experiment: experiment.md
      - Latent models: latent-models.md
      - Checking against MCMC: checking.md
  - Reference:
      - Detection and limits: detection.md
      - sample and Posterior: posterior.md
      - Data: data.md
      - Updating and files: updating.md
      - A posterior as a prior: as-prior.md
      - Decisions: decisions.md
      - Plots: plots.md
      - Builders: models.md
      - Estimators: estimators.md
      - validate and calibrate: validation.md
      - Versions: versions.md
      - API: api.md
  - Internals:
      - Architecture: architecture.md
      - Adding a route: adding-a-route.md
      - Samplers and modes: samplers.md
      - Differential testing: differential-testing.md
      - Glossary: glossary.md
      - Benchmarks: benchmarks.md
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
      pygments_style: github-dark
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      custom_templates: docs/templates
      handlers:
        python:
          paths: [build/as-shipped]
          options:
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false # the builders describe the keys of `**options`
            docstring_section_style: list
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            show_signature_annotations: true
            line_length: 90
            members_order: source
            heading_level: 3
            filters: ["!^_", "^__getitem__$"]
