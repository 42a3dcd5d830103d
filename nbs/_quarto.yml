project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    grid:
      body-width: 1100px

website:
  search: true
  navbar:
    background: primary
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
