"""Ray Data and Ray Train, on a cluster that the user has connected. memguard never starts one."""

from memguard.adapters import Traits

TRAITS = Traits(out_of_reach="{library} computes lazily, elsewhere")
