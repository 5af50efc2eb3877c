"""The MP2 energy of water, from a four-index transform of integrals in a file.

PySCF (pyscf.org, Apache-2.0) supplies the integrals, the orbitals and the reference
energy. Needs `pip install pyscf`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from pyscf import gto, mp, scf

import contractile as ct

water = gto.M(
    atom="O 0 0 0.1173; H 0 0.7572 -0.4692; H 0 -0.7572 -0.4692",
    basis="cc-pVTZ",
    verbose=0,
)
field = scf.RHF(water).run(conv_tol=1e-11)
filled = field.mo_occ > 0
occupied, virtual = field.mo_coeff[:, filled], field.mo_coeff[:, ~filled]

with tempfile.TemporaryDirectory() as folder:
    integrals = Path(folder, "integrals.npy")
    np.save(integrals, water.intor("int2e"))
    transform = ct.einsum(
        "pqrs,pi,qa,rj,sb->iajb", integrals, occupied, virtual, occupied, virtual
    )
    print(ct.explain(transform))
    iajb = ct.compute(transform)

gap = field.mo_energy[filled, None] - field.mo_energy[~filled]
amplitudes = iajb / (gap[:, :, None, None] + gap)
energy = np.sum(amplitudes * (2 * iajb - iajb.transpose(0, 3, 2, 1)))
reference = mp.MP2(field).run().e_corr

print(f"\nMP2 correlation energy: {energy:.12f} hartree")
print(f"PySCF's own:            {reference:.12f} hartree")
if not abs(energy - reference) < 1e-9:
    sys.exit("the energies differ by more than 1e-9 hartree")
