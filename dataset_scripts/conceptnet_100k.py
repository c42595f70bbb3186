"""Publish ConceptNet-100K: python dataset_scripts/conceptnet_100k.py --output DIR"""

from publisher import main

if __name__ == "__main__":
    main("conceptnet-100k")
