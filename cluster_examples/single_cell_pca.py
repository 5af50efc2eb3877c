"""Store each cell's leading components. Usage: COUNTS.h5ad SCORES.npy [WORKERS]"""

import sys

import numpy as np

import contractile as ct

if __name__ == "__main__":
    with ct.cluster(workers=int(sys.argv[3]) if sys.argv[3:] else 1):
        counts = ct.open(f"{sys.argv[1]}:X")
        x = np.log1p(counts / counts.sum(1, keepdims=True) * 1e4)
        u, s, _ = ct.linalg.truncated_svd(x - x.mean(0), 20, memory="400MB")
        ct.store(u * s, sys.argv[2], memory="400MB")
