"""Publish CoDEx-S: python dataset_scripts/codex_s.py --output DIR"""

from publisher import main

if __name__ == "__main__":
    main("codex-s")
