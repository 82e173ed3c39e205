/* Stands in for libamdhip64 and the ROCr runtime under it: their two masks, contexts and memory. */
#include "machine.h"

#include <ctype.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100, INVALID_DEVICE, ECC = 214, UNKNOWN = 999 };
enum { INTEGRATED = 16, CAPABILITY_MAJOR = 23, CAPABILITY_MINOR = 61 };
enum { MAX_AGENTS = 64, BACKED_BYTES = 4096 };

typedef struct {
    const Device *device;
    char uuid[24], address[16];
    int gfx, integrated, context; /* the context's slot in the ledger, or -1 */
} Agent;

typedef struct {
    Agent *at[MAX_AGENTS];
    int count;
} List;

/* Only the start of an allocation is real memory. */
typedef struct {
    char bytes[BACKED_BYTES];
    Agent *agent;
    int64_t size;
} Allocation;

static Agent agents[MAX_AGENTS];
static List shown;
static pid_t starter;
static __thread int current;

static bool contains(const List *list, const Agent *agent) {
    for (int i = 0; i < list->count; i++)
        if (list->at[i] == agent) return true;
    return false;
}

/* One render node that the user may not open stops the whole runtime. */
static List read_agents(void) {
    List all = {0};
    FILE *file = fdopen(state_open("root/agents", O_RDONLY), "r");
    unsigned long long unique;
    int slot, denied, any_denied = 0;
    for (Agent *a = agents; all.count < MAX_AGENTS; a++) {
        if (fscanf(file, "%d %llx %15s %d %d %d", &slot, &unique, a->address, &a->gfx, &a->integrated, &denied) != 6)
            break;
        sprintf(a->uuid, unique ? "GPU-%016llx" : "GPU-XX", unique);
        a->device = &machine->devices[slot];
        a->context = -1;
        all.at[all.count++] = a;
        any_denied |= denied;
    }
    fclose(file);
    return any_denied ? (List){0} : all;
}

static long rocr_index(const List *all, char *entry) {
    while (isspace(*entry)) entry++;
    for (char *end = entry + strlen(entry); end > entry && isspace(end[-1]);) *--end = 0;
    if (toupper(*entry) != 'G') {
        char *end;
        long index = strtol(entry, &end, 0);
        return *end || !*entry ? -1 : index;
    }
    long found = -1, matches = 0;
    for (int i = 0; i < all->count && strlen(entry) >= 5; i++)
        if (strcmp(all->at[i]->uuid, "GPU-XX") && !strncasecmp(all->at[i]->uuid, entry, strlen(entry)))
            found = i, matches++;
    return matches == 1 ? found : -1;
}

static long hip_index(const List *all, char *entry) {
    char plain[24];
    for (int i = 0; i < all->count && strstr(entry, "GPU-"); i++)
        if (strstr(all->at[i]->uuid, entry)) return i;
    sprintf(plain, "%d", atoi(entry));
    return strcmp(plain, entry) ? -1 : atoi(entry);
}

/* Both masks end at a bad entry. A repeated one ends ROCr's, and is passed over in HIP's. */
static List narrowed(List all, const char *mask, long (*index_of)(const List *, char *)) {
    if (!mask) return all;
    List kept = {0};
    char *copy = strdup(mask), *rest = copy;
    for (char *entry; (entry = strsep(&rest, ","));) {
        long index = index_of(&all, entry);
        if (index < 0 || index >= all.count) break;
        if (!contains(&kept, all.at[index]))
            kept.at[kept.count++] = all.at[index];
        else if (index_of == rocr_index)
            break;
    }
    free(copy);
    return kept;
}

/* The real runtime maps a page of /dev/kfd, which a fork does not inherit. */
static void map_kfd(void) {
    int fd = state_open("root/dev/kfd", O_RDONLY);
    if (fd < 0) return;
    madvise(mmap(NULL, 4096, PROT_READ, MAP_SHARED, fd, 0), 4096, MADV_DONTFORK);
    close(fd);
}

static void start_once(void) {
    starter = getpid();
    if (!machine_attach()) return;
    List rocr = narrowed(read_agents(), getenv("ROCR_VISIBLE_DEVICES"), rocr_index), known = {0};
    bool fails = false;
    for (int i = 0; i < rocr.count; i++) {
        fails |= has_fault(rocr.at[i]->device, FAULT_CUINIT_FAILS);
        if (!has_fault(rocr.at[i]->device, FAULT_NVML_ONLY)) known.at[known.count++] = rocr.at[i];
    }
    const char *mask = getenv("HIP_VISIBLE_DEVICES") ?: getenv("CUDA_VISIBLE_DEVICES");
    if (!fails) shown = narrowed(known, mask, hip_index);
    sleep_us(machine->cu_init_us_per_gpu * shown.count);
    map_kfd();
    log_event("cuInit", NULL, shown.count ? OK : NO_DEVICE, 0);
}

/* Any call starts the runtime. */
static int check(int ordinal) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
    if (!shown.count) return NO_DEVICE;
    return ordinal >= 0 && ordinal < shown.count ? OK : INVALID_DEVICE;
}

static int create_context(Agent *agent) {
    const Device *device = agent->device;
    if (has_fault(device, FAULT_LOST)) return UNKNOWN;
    if (has_fault(device, FAULT_ECC)) return ECC;
    if (ledger_free(device) < machine->context_bytes) return OUT_OF_MEMORY;
    agent->context = ledger_claim(device, machine->context_bytes);
    return agent->context < 0 ? OUT_OF_MEMORY : OK;
}

/* The first call that needs the current device creates its context. */
static int enter(void) {
    TRY(check(current));
    if (starter != getpid()) return INVALID_DEVICE;
    Agent *agent = shown.at[current];
    if (agent->context >= 0) return OK;
    hang_while(agent->device, FAULT_CONTEXT_HANG);
    sleep_us(machine->context_us);
    ledger_lock();
    int result = create_context(agent);
    log_event("ctxCreate", agent->device, result, machine->context_bytes);
    ledger_unlock();
    return result;
}

API const char *hipGetErrorName(int code) {
    switch (code) {
    case OK: return "hipSuccess";
    case INVALID_VALUE: return "hipErrorInvalidValue";
    case OUT_OF_MEMORY: return "hipErrorOutOfMemory";
    case NO_DEVICE: return "hipErrorNoDevice";
    case INVALID_DEVICE: return "hipErrorInvalidDevice";
    case ECC: return "hipErrorECCNotCorrectable";
    default: return "hipErrorUnknown";
    }
}

API int hipInit(unsigned flags) { return check(0); }
API int hipRuntimeGetVersion(int *version) { return *version = 60342134, OK; }

API int hipGetDeviceCount(int *count) {
    int result = check(0);
    *count = shown.count;
    return result;
}

API int hipSetDevice(int ordinal) {
    TRY(check(ordinal));
    current = ordinal;
    return OK;
}

API int hipDeviceGetName(char *name, int size, int ordinal) {
    TRY(check(ordinal));
    snprintf(name, size, "%s", shown.at[ordinal]->device->name);
    return OK;
}

API int hipDeviceGetPCIBusId(char *address, int size, int ordinal) {
    TRY(check(ordinal));
    snprintf(address, size, "%s", shown.at[ordinal]->address);
    return OK;
}

API int hipDeviceGetUuid(char *uuid, int ordinal) {
    TRY(check(ordinal));
    memcpy(uuid, shown.at[ordinal]->uuid + strlen("GPU-"), 16);
    return OK;
}

API int hipDeviceTotalMem(size_t *total, int ordinal) {
    TRY(check(ordinal));
    *total = shown.at[ordinal]->device->total;
    return OK;
}

API int hipDeviceGetAttribute(int *value, int attribute, int ordinal) {
    TRY(check(ordinal));
    switch (attribute) {
    case INTEGRATED: return *value = shown.at[ordinal]->integrated, OK;
    case CAPABILITY_MAJOR: return *value = shown.at[ordinal]->gfx / 10000, OK;
    case CAPABILITY_MINOR: return *value = shown.at[ordinal]->gfx / 100 % 100, OK;
    default: return INVALID_VALUE;
    }
}

API int hipDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
    TRY(check(ordinal));
    *flags = 0;
    *active = shown.at[ordinal]->context >= 0;
    return OK;
}

API int hipMalloc(void **pointer, size_t size) {
    TRY(enter());
    Agent *agent = shown.at[current];
    ledger_lock();
    int result = size <= (size_t)ledger_free(agent->device) ? OK : OUT_OF_MEMORY;
    if (!result) ledger_adjust(agent->context, size);
    log_event("alloc", agent->device, result, size);
    ledger_unlock();
    TRY(result);
    *(Allocation *)(*pointer = malloc(sizeof(Allocation))) = (Allocation){.agent = agent, .size = size};
    return OK;
}

API int hipFree(Allocation *allocation) {
    if (!allocation) return OK;
    ledger_adjust(allocation->agent->context, -allocation->size);
    log_event("free", allocation->agent->device, OK, allocation->size);
    free(allocation);
    return OK;
}

API int hipMemset(void *to, int value, size_t size) {
    TRY(enter());
    return size > BACKED_BYTES ? INVALID_VALUE : (memset(to, value, size), OK);
}

API int hipMemcpy(void *to, const void *from, size_t size, int kind) {
    TRY(enter());
    return size > BACKED_BYTES ? INVALID_VALUE : (memcpy(to, from, size), OK);
}

API int hipMemGetInfo(size_t *free, size_t *total) {
    TRY(enter());
    *free = ledger_free(shown.at[current]->device);
    *total = shown.at[current]->device->total;
    return OK;
}

API int hipDeviceReset(void) {
    TRY(check(current));
    Agent *agent = shown.at[current];
    if (agent->context < 0) return OK;
    ledger_release(agent->context);
    agent->context = -1;
    log_event("ctxDestroy", agent->device, OK, 0);
    return OK;
}

/* Not HIP's: the name that the event log gives to an ordinal, for job.py and the tests. */
API const char *fleetsimLabel(int ordinal) { return check(ordinal) ? NULL : shown.at[ordinal]->device->uuid; }
