"""Publish FB15k-237: python dataset_scripts/fb15k_237.py --output DIR"""

from publisher import main

if __name__ == "__main__":
    main("fb15k-237")
