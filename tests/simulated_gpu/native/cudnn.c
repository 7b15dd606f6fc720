// libcudnn 9: the two answers that the CUDA provider checks.
#include "card.h"

size_t cudnnGetVersion(void) { return 91400; }

int cudnnCreate(void **handle) {
    *handle = &card;
    return SUCCESS;
}
