# The newest releases that have been tested. `.ci/releases latest` tries this list without its pins.
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  - uv
  - pip:
      - apache-tvm-ffi==0.1.16
      - jax==0.12.2
      - jaxlib==0.12.2
      - ml_dtypes==0.7.0
      - mlx[cpu]==0.32.5
      - numpy==2.5.5
      - onnxruntime==1.32.0
      - paddlepaddle==3.3.1
      - pyarrow==27.0.0
      - tensorflow-cpu==2.22.0
      - warp-lang==1.20.1
      # For the tests:
      - drjit==1.5.0
      - hypothesis==6.178.0
      - onnx==1.24.0
      - pandas==3.1.2
      - pillow==13.0.0
      - pytest==9.2.0
      - pytest-xdist==3.9.0
      - safetensors==0.8.0
      - scipy==1.18.1
