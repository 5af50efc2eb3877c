"""Store each sample's leading components. Usage: 'CHR*.bed' SCORES.npy [WORKERS]"""

import sys

import numpy as np

import contractile as ct

if __name__ == "__main__":
    with ct.cluster(workers=int(sys.argv[3]) if sys.argv[3:] else 1):
        p = np.nanmean(g := ct.open(sys.argv[1]), axis=0) / 2
        z = np.nan_to_num((g - 2 * p) / np.sqrt(2 * p * (1 - p)))
        u, s, _ = ct.linalg.truncated_svd(z, 10, memory="400MB")
        ct.store(u * s, sys.argv[2], memory="400MB")
