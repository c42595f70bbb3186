"""`python -m cabkgc_hf` is the `cabkgc` program."""

from cabkgc_cli.main import main

raise SystemExit(main())
