"""Publish WN18RR: python dataset_scripts/wn18rr.py --output DIR"""

from publisher import main

if __name__ == "__main__":
    main("wn18rr")
