# The oldest release of each framework that is supported. These never rise.
dependencies:
  - python=3.11
  - pytorch-cpu=2.5.1
  - numpy=1.26.4
  - uv
  - pip:
      - apache-tvm-ffi==0.1.16
      - jax==0.4.35
      - jaxlib==0.4.35
      - ml_dtypes==0.4.1
      - mlx[cpu]==0.31.0
      - numpy==1.26.4
      - onnxruntime==1.20.0
      - paddlepaddle==3.3.1
      - pyarrow==17.0.0
      - tensorflow-cpu==2.18.0
      - warp-lang==1.20.1
      # For the tests:
      - drjit==1.5.0
      - hypothesis==6.178.0
      - onnx==1.17.0
      - pandas==3.0.6
      - pillow==13.0.0
      - pytest==9.2.0
      - pytest-xdist==3.9.0
      - safetensors==0.8.0
