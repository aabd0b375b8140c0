# nbs/_quarto.yml links here, so paths are relative to nbs. Build the site with `nbdev-docs`.
project:
  type: website

format:
  html:
    toc: true
    grid:
      body-width: 1100px
      margin-width: 180px
    include-in-header: # lines of code have up to 120 characters
      text: "<style>div.sourceCode, .cell-output pre { font-size: 0.85em }</style>"

filters: [docs/readme.lua]

website:
  page-navigation: true
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - { text: Start, href: index.ipynb }
      - { section: Manual, contents: "docs/*.qmd" }
      - { section: Configuration, contents: "0*.ipynb" }
      - { section: Data, contents: "1*.ipynb" }
      - { section: Backends, contents: "2*.ipynb" }
      - { section: Models, contents: "3*.ipynb" }
      - { section: Optimizers, contents: "4*.ipynb" }
      - { section: Training, contents: "5*.ipynb" }
      - { section: "Using, saving, scaling", contents: "6*.ipynb" }
      - { section: "Exchange, CALM, monitoring", contents: "7*.ipynb" }
      - { section: Putting it together, contents: "8*.ipynb" }
      - { section: Recipes, contents: "9*.ipynb" }

metadata-files: [nbdev.yml]
