// libnvidia-ml: the questions that `machine.py` asks.
#include "card.h"

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = card.count;
    return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "%s", card.driver);
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion(int *version) {
    *version = card.cuda;
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return nvmlSystemGetCudaDriverVersion(version); }
