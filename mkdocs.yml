# The settings of Zensical, which `make docs` runs. That target first copies the pages into build/pages as they
# lie in the repository, so that the same relative links work in a clone and on the site.
site_name: streamfmt
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 4

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/fence_examples.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            separate_signature: true
            line_length: 90
            merge_init_into_class: true
            members_order: source
            inherited_members: true
            filters: ["!^_", "^__(getitem|getitems|iter|len)__$"]
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false

nav:
  - Home: README.md
  - docs/getting-started.md
  - Make a dataset:
      - docs/convert.md
      - docs/writing.md
      - docs/optimize.md
      - docs/values.md
      - docs/migrating.md
  - Look at it and shape it:
      - docs/show.md
      - docs/reading.md
      - docs/columns.md
      - docs/packing.md
      - docs/mixtures.md
  - Load it:
      - docs/loading.md
      - docs/shuffling.md
      - docs/batching.md
      - docs/resuming.md
      - docs/planning.md
  - Train a model:
      - docs/images.md
      - docs/audio.md
      - docs/video.md
      - docs/speech.md
      - docs/latents.md
      - docs/pretraining.md
      - docs/fine-tuning.md
  - Use a trainer:
      - docs/torchrun.md
      - docs/launchers.md
      - docs/lightning.md
      - docs/accelerate.md
      - docs/transformers.md
  - Run it for long:
      - docs/storage.md
      - docs/cache.md
      - docs/tuning.md
      - docs/errors.md
  - Reference:
      - docs/api.md
      - docs/cli.md
      - docs/glossary.md
      - docs/guarantees.md
      - docs/benchmarks.md
  - Specifications:
      - spec/README.md
      - spec/format.md
      - spec/order.md
  - Work on streamfmt:
      - CONTRIBUTING.md
      - docs/architecture.md
