name: pybernstop
display_name: pybernstop
categories: [Image Processing, IO, Measurement]
contributions:
  commands:
    - id: pybernstop.get_reader
      title: Open photon counts
      python_name: pybernstop.napari.layers:get_reader
    - id: pybernstop.simulate_sample
      title: Simulate photon counts
      python_name: pybernstop.napari.layers:simulate_sample
    - id: pybernstop.reconstruct
      title: Reconstruct
      python_name: pybernstop.napari.widgets:make_reconstruct_panel
    - id: pybernstop.measure
      title: Measure regions
      python_name: pybernstop.napari.widgets:make_measure_panel
    - id: pybernstop.lifetimes
      title: Find lifetimes
      python_name: pybernstop.napari.widgets:make_lifetime_panel
  readers:
    - command: pybernstop.get_reader
      filename_patterns:
        ["*.ptu", "*.sdt", "*.lif", "*.fits", "*.fit", "*.fts", "*.fz", "*.fits.gz", "*.h5", "*.hdf5", "*.nxs", "*.mat", "*.npz"]
  sample_data:
    - command: pybernstop.simulate_sample
      key: phantom
      display_name: Few-photon FLIM phantom
  widgets:
    - command: pybernstop.reconstruct
      display_name: Reconstruct
      tabify: true
    - command: pybernstop.measure
      display_name: Measure regions
      tabify: true
    - command: pybernstop.lifetimes
      display_name: Find lifetimes
      tabify: true
