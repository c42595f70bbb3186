"""The upstream files of each benchmark, pinned to a commit and a checksum."""

from cabkgc_hf.data.benchmarks.downloads import PinnedFile

_CONVE = "TimDettmers/ConvE/f3c0eb286025410fa5b4c04696c918264163d0ca"
_KG_BERT = "yao8839836/kg-bert/0b8f625108efcb9b43603b6840f2548ff3d3c973/data"
_VILLMOW = "villmow/datasets_knowledge_embedding/9e392453d6804d1f51c13e5650ae58ed48b638d5"
_CODEX = "tsafavi/codex/3132e426c2a6b643b70bad679905a3a6270be440/data"
_SYNKGR = "morethan987/SynKGR/1cd681dc8a3be6b06d6b7f58080836301bf3a18c/data"
_BIQUE = "guojiapub/BiQUE/548de69f803f541b30fc4ab27c6d25632f1a7bf7/src_data"
_TRANSRHS = "tjuzhangfx/TransRHS/10ec1a7922c7fe9ed40767886f3b00ed9b189788"

_NELL = PinnedFile(
    f"{_TRANSRHS}/data.zip", "c2aa36d282bf0df3af30740372be5818dd50a67833e5da2b1c6dcf4bb60259ab"
)

# benchmark -> role -> file
UPSTREAM_FILES = {
    "fb15k-237": {
        "archive": PinnedFile(
            f"{_CONVE}/FB15k-237.tar.gz",
            "311df7930f842a02979eaa7a802484a6afe62303c07f915f1e6edbc30cbe05e8",
        ),
        "entity_names": PinnedFile(
            f"{_KG_BERT}/FB15k-237/FB15k_mid2name.txt",
            "4da94b8059a83bc7e08c832f573d34221d38e85030576e332a0d0e9726d13d73",
        ),
        "relation_names": PinnedFile(
            f"{_KG_BERT}/FB15k-237/relation2text.txt",
            "4bf7cb6ea0ac09b17ad210889f723be5e079669f6ae5d507787e1320bbaa0f72",
        ),
    },
    "wn18rr": {
        "archive": PinnedFile(
            f"{_CONVE}/WN18RR.tar.gz",
            "1eb9152f804c140d163462c0d49f65e5a0b30ab5fbb375c5e3353c11a6249060",
        ),
        "train_synsets": PinnedFile(
            f"{_VILLMOW}/WN18RR/text/train.txt",
            "a35aca3c963b71b8efa935c172bf07afe4472655552a0ad8d3b396b4154f1f29",
        ),
        "validation_synsets": PinnedFile(
            f"{_VILLMOW}/WN18RR/text/valid.txt",
            "2c71419fcd86a1720020a8709ab3e8bbb6e0d097a8abce41135fe4c43fec5f84",
        ),
        "test_synsets": PinnedFile(
            f"{_VILLMOW}/WN18RR/text/test.txt",
            "80cfa61fe62ba084f58de42d8d0b384dc8b76bcd2ef7065b1a292a1e72b44c33",
        ),
        "relation_names": PinnedFile(
            f"{_KG_BERT}/WN18RR/relation2text.txt",
            "91b1de5585d686ed31498d50f1c4eed44ba9486dffbbcc0c28927ac884184918",
        ),
        "entity_descriptions": PinnedFile(
            f"{_KG_BERT}/WN18RR/entity2text.txt",
            "8f5c6f11753dafa879917b9bdf73d398ceb3bd4bed8d5553177e1e0f2c37521f",
        ),
    },
    "codex-s": {
        "train": PinnedFile(
            f"{_CODEX}/triples/codex-s/train.txt",
            "64f93b7f314f3936a6f65739721429db3f6a7c8f5a1e1104ec3bb544f7434f59",
        ),
        "validation": PinnedFile(
            f"{_CODEX}/triples/codex-s/valid.txt",
            "3831c0e57daef03c3a18cdd1a72e370b496f696c5218883d35c7d2ab8a6a772c",
        ),
        "test": PinnedFile(
            f"{_CODEX}/triples/codex-s/test.txt",
            "27127fcb34688c4778e88a39ef3c9b540807da846021e9d9685660ac1838aca1",
        ),
        "entity_names": PinnedFile(
            f"{_SYNKGR}/CoDEx-S/entity2name.txt",
            "baef05b4bf08d062087b2a2fcd263c669307a50c6b2edfb32035572f3530d4a8",
        ),
        "relation_names": PinnedFile(
            f"{_CODEX}/relations/en/relations.json",
            "2b467fab26430a0500e5fe82cdb9b3c4fbcfda01827ff3bfa833dc5470ad92f7",
        ),
    },
    "conceptnet-100k": {
        "train": PinnedFile(
            f"{_BIQUE}/conceptnet-100k/train",
            "ab1f9d757f166a5344c0e1dde4cf47af012a99a64710cece43c5c926963d228f",
        ),
        "validation": PinnedFile(
            f"{_BIQUE}/conceptnet-100k/valid",
            "7d3feaae5f98bfa5061ec287b4623c5922580b90f910d6c90c629ac109c4adff",
        ),
        "test": PinnedFile(
            f"{_BIQUE}/conceptnet-100k/test",
            "c90350c5b564c83b17d155328dcd3697165dc03718fc2134d017abf6d85e7740",
        ),
    },
    "nations": {
        "archive": PinnedFile(
            f"{_CONVE}/nations.tar.gz",
            "feb3e3e027103089934ea7dfb67d2048d8a43e65d6757a86f2e037acb66f640b",
        ),
    },
    "umls": {
        "archive": PinnedFile(
            f"{_CONVE}/umls.tar.gz",
            "26223aa91f0ec8db2324e0f489b9a4425e04d1d0df72ce5cfd62af4b91aee6fd",
        ),
    },
    "kinship": {
        "archive": PinnedFile(
            f"{_CONVE}/kinship.tar.gz",
            "a3cb9ca67213eb38133aebc12901195e283d844ebd59f1a6cbf2d4fa12ced4e6",
        ),
    },
    "nell-location": {"archive": _NELL},
    "nell-sport": {"archive": _NELL},
}

# The labeled negatives of the validation split. `publish_benchmark` does not export them.
NEGATIVE_TRIPLE_FILES = {
    "codex-s": PinnedFile(
        f"{_CODEX}/triples/codex-s/valid_negatives.txt",
        "c1d84860d6ee786419f1f118d0e9479c6614283b3e267afc158734389036901f",
    ),
}
