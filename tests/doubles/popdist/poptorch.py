import poptorch

import popdist


class Options(poptorch.Options):
    def __init__(self, ipus_per_replica=None):
        super().__init__()
        super().replicationFactor(popdist.getNumTotalReplicas() // popdist.getNumInstances())
        self.processes = popdist.getNumInstances()

    def replicationFactor(self, replication_factor):
        raise RuntimeError("poprun sets the replicas")
