site_name: Duto
site_description: Durable pipes and filters for Python
use_directory_urls: false  # So that the site also works from a folder, with no server.
strict: true
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /examples/*/
validation:
  omitted_files: warn
  anchors: warn
hooks: [docs/hooks.py]
markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_attribute_values: false
            show_labels: false
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - README.md
  - tutorial.md
  - How to:
      - how-to/web-request.md
      - how-to/load-a-table.md
      - how-to/dead-letters.md
      - how-to/change-broker.md
      - celery.md
      - examples/README.md
  - Building:
      - pipelines.md
      - pipes.md
      - bodies.md
      - jobs.md
      - map.md
      - sources.md
      - files.md
      - collecting.md
      - failures.md
      - limits.md
      - database.md
      - django.md
      - code.md
      - developing.md
      - testing.md
  - Operating:
      - explain.md
      - workers.md
      - dashboard.md
      - observing.md
      - deployment.md
      - upgrades.md
  - Brokers:
      - brokers/README.md
      - brokers/sqlite.md
      - brokers/postgres.md
      - brokers/redis.md
      - brokers/rabbitmq.md
      - brokers/azure.md
      - brokers/msmq.md
      - dotnet.md
  - Reference:
      - reference.md
      - commands.md
      - guarantees.md
      - platforms.md
      - benchmarks.md
      - architecture.md
