"""Write inputs for the fuzzers to start from: python seed.py FOLDER"""

import struct
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[2] / "tests/support"))
from foreign import binfile, ge_file, reference

X = np.arange(6, dtype="float16").reshape(2, 3)
NZ = np.zeros((1, 1, 16, 16), "int8")
STEP = b"data/0_1/0/"
INDEX = (
    b"Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,Index,Dtype,Format,Shape,"
    b"Max,Min,Mean,Norm,Tensor Path\n0_1,0,L/AddOperation,AddOperation,0_1,input,1_x,float,nd,2x3,"
    b"1,0,0.5,2,N/A\n"
)
TREE = {
    STEP + b"0_L/before/intensor0.bin": b"",
    STEP + b"0_L/1_AddOperation/after/outtensor0_y.bin": reference(X, "0_intensor0.bin"),
    STEP + b"0_L/1_AddOperation/op_param.json": b"{}",
    STEP + b"0_L/1_AddOperation/0_AddKernel/after/outtensor0.bin": b"",
    STEP + b"statistic.csv": INDEX,
    b"0/model/1/mapping.csv": b"123456789,Add.a.1.2.3",
    b"0/model/1/123456789": b"x",
}
SEEDS = {
    "binfile": [
        binfile(X) * 2,
        binfile(NZ, "FRACTAL_NZ", logical_dims="3,5"),
        binfile(X, data=False, max=1, min=0, mean=0, l2norm=1),
        reference(X, "tensor.bin"),
    ],
    "ge_file": [ge_file("add", 5, [X, (NZ, "FRACTAL_NZ", (3, 5))], [X])],
    "ext_info": [b"\x01" + struct.pack("<iIiiI", 0, 4, 3, 1, 68) + bytes(68)],
    "tree": [b"".join(path + b"\0" + contents + b"\0" for path, contents in TREE.items())],
}

for target, seeds in SEEDS.items():
    (folder := Path(sys.argv[1], target)).mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds):
        (folder / f"seed{index}").write_bytes(seed)
