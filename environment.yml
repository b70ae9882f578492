# conda env create -f environment.yml && conda activate compression-recipes && pip install --no-deps -e .
name: compression-recipes
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.11,<3.14
  - pip
  - accelerate >=1.10,<2
  - charset-normalizer >=3.5
  - datasets >=4,<6
  - defusedxml >=0.7
  - evaluate >=0.4.6,<0.5
  - filelock >=3.16
  - h5py >=3.12,<4
  - huggingface_hub >=1.5,<3
  - joblib >=1.4
  - matplotlib-base >=3.8,<4
  - numpy >=1.26,<3
  - onnx >=1.19,<2
  - onnxruntime >=1.23,<2
  - onnxscript >=0.6,<1
  - openpyxl >=3.1
  - pandas >=2.2
  - peft >=0.18,<1
  - platformdirs >=4
  - psutil >=5.9
  - pyarrow >=21
  - pytorch-cpu >=2.12,<3
  - safetensors >=0.8
  - scikit-learn >=1.5,<2
  - scipy >=1.13,<2
  - tabulate >=0.9
  - tqdm >=4.66
  - transformers >=5.17,<6
  - ipywidgets >=8.1,<9
  - jupyterlab >=4.2,<5
  - papermill >=2.6,<3
  - pip:
      - constriction >=0.5,<0.6
