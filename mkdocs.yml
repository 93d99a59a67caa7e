site_name: aloader
site_description: An asyncio-native data loader for machine learning
site_dir: build/site
use_directory_urls: false  # So that the pages also open from the disk.
strict: true
exclude_docs: /site/
hooks: [docs/site/examples.py]
watch: [aloader, examples]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  custom_dir: docs/site/theme
  font: false  # Or the pages would fetch fonts from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # The source is read, and nothing is imported.
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!^read_(batch|column|lengths)$"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - Guides:
      - A training loop: training.md
      - Images: images.md
      - Language models: language-models.md
      - Speech: speech.md
      - Serving: serving.md
      - Moving from torch: torch.md
      - Training frameworks: frameworks.md
      - Finding the bottleneck: stats.md
  - Your data:
      - formats.md
      - folders.md
      - tables.md
      - image-decoding.md
      - audio.md
      - storage.md
      - datasets.md
      - preparing.md
      - packing.md
      - streams.md
  - The loader:
      - loading.md
      - workers.md
      - collation.md
      - resume.md
      - failures.md
      - guarantees.md
      - devices.md
      - device-plugins.md
      - ray.md
      - batcher.md
      - torch-differences.md
  - Look up:
      - api.md
      - command-line.md
      - performance.md
      - platforms.md
  - Inside:
      - architecture.md
      - testing.md
