"""The data path of Shoal 0.1, which its runs need for their fingerprints and their order."""
