site_name: lensvllm
site_dir: out/site
# So that the site works from a folder, with no server.
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks:
  - scripts/site_pages.py
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.tabs, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: white }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: black }
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/site_reference.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Start:
      - index.md
      - install.md
      - Tutorial: tutorial.md
      - Coming from other tools: coming-from.md
      - troubleshooting.md
      - glossary.md
  - Guides:
      - Record:
          - guides/recording.md
          - guides/corpora.md
          - guides/compiled-taps.md
          - guides/servers.md
          - guides/async.md
          - guides/images.md
      - Read:
          - guides/selecting.md
          - guides/views.md
          - guides/experts.md
          - guides/inside.md
          - guides/probes.md
          - guides/features.md
      - Change and explain:
          - guides/interventions.md
          - guides/experiments.md
          - guides/comparing.md
      - Deploy:
          - guides/ranges.md
          - guides/cost.md
  - Reference:
      - Calls:
          - reference/recording.md
          - reference/trace.md
          - reference/measures.md
          - reference/views.md
          - reference/probes.md
          - reference/features.md
          - reference/interventions.md
          - reference/experiments.md
          - reference/comparing.md
          - reference/ranges.md
          - reference/cost.md
          - reference/errors.md
          - reference/command-line.md
      - Data:
          - reference/sites.md
          - reference/arguments.md
          - reference/prompt-files.md
          - reference/format.md
  - About:
      - support.md
      - models.md
      - performance.md
      - releases.md
      - contributing.md
      - architecture.md
