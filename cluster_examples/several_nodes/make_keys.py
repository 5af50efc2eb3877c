"""Make a private folder with a cluster's TLS key and the Dask settings that use it."""

import argparse
import json
import os
from pathlib import Path

from distributed import Security


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="new, on a disk that all nodes share")
    folder = parser.parse_args().folder.resolve()
    if folder.exists():
        parser.error(f"{folder} exists: a running cluster may depend on its key")

    os.umask(0o077)  # Whoever reads the key can run code as you.
    folder.mkdir(parents=True)
    security = Security.temporary()
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    key.write_text(security.tls_client_key)
    certificate.write_text(security.tls_client_cert)

    pair = {"key": str(key), "cert": str(certificate)}
    tls = {
        "ca-file": str(certificate),
        "scheduler": pair,
        "worker": pair,
        "client": pair,
    }
    no_pages = {"http": {"routes": []}}  # Dask's HTTP ports ask for no key.
    settings = {
        "distributed": {
            "comm": {"require-encryption": True, "tls": tls},
            "scheduler": no_pages,
            "worker": no_pages,
        }
    }
    (folder / "dask.json").write_text(json.dumps(settings, indent=2))
    print(f"wrote the key and Dask's settings to {folder}")


if __name__ == "__main__":
    main()
