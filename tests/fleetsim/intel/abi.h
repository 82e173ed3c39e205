/* As much of Level Zero's interface as the simulator needs, so that it builds without Intel's headers.
 * With INTEL_HEADERS, the same sources are built against the real ones instead. */
#pragma once
#ifdef INTEL_HEADERS
#include <level_zero/zes_api.h>
#else
#include <stdint.h>

typedef int ze_result_t;
typedef uint32_t ze_init_flags_t, zes_init_flags_t;
typedef void *ze_driver_handle_t, *ze_device_handle_t, *ze_context_handle_t, *ze_command_list_handle_t;
typedef void *ze_event_handle_t, *zes_driver_handle_t, *zes_device_handle_t, *zes_mem_handle_t;
typedef void *zes_engine_handle_t;

enum {
    ZE_RESULT_SUCCESS = 0,
    ZE_RESULT_ERROR_DEVICE_LOST = 0x70000001,
    ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY = 0x70000003,
    ZE_RESULT_ERROR_UNINITIALIZED = 0x78000001,
    ZE_RESULT_ERROR_UNSUPPORTED_FEATURE = 0x78000003,
    ZE_RESULT_ERROR_INVALID_SIZE = 0x78000008,
    ZE_RESULT_ERROR_UNSUPPORTED_SIZE = 0x78000009,
    ZE_DEVICE_TYPE_GPU = 1,
    ZE_DEVICE_PROPERTY_FLAG_INTEGRATED = 1,
    ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS = 1,
    ZES_RESET_REASON_FLAG_WEDGED = 1,
    ZES_RESET_REASON_FLAG_REPAIR = 2,
    ZES_MEM_HEALTH_OK = 1,
    ZES_MEM_HEALTH_CRITICAL = 3,
    ZES_MEM_LOC_DEVICE = 1,
    ZES_ENGINE_GROUP_ALL = 0,
    ZES_ENGINE_TYPE_FLAG_COMPUTE = 2,
    ZES_ENGINE_TYPE_FLAG_RENDER = 32,
};

#define TYPED(name, fields) \
    typedef struct {        \
        uint32_t stype;     \
        void *pNext;        \
        fields;             \
    } name

typedef struct {
    uint32_t domain, bus, device, function;
} PciAddress;
typedef struct {
    uint8_t id[16];
} Uuid;
typedef struct {
    uint64_t activeTime, timestamp;
} zes_engine_stats_t;

TYPED(ze_device_properties_t, uint32_t type; uint32_t vendorId; uint32_t deviceId; uint32_t flags;
      uint32_t unused[2]; uint64_t maxMemAllocSize; uint64_t unused_too[6]; Uuid uuid; char name[256]);
TYPED(ze_device_memory_properties_t, uint32_t unused[3]; uint64_t totalSize; char name[256]);
TYPED(ze_pci_ext_properties_t, PciAddress address; int64_t unused[2]);
TYPED(ze_context_desc_t, uint32_t flags);
TYPED(ze_command_queue_desc_t, uint32_t unused[3]; uint32_t mode; uint32_t priority);
TYPED(ze_device_mem_alloc_desc_t, uint32_t unused[2]);
TYPED(zes_device_properties_t, ze_device_properties_t core; uint32_t numSubdevices; char unused[6 * 64]);
TYPED(zes_pci_properties_t, PciAddress address; int64_t unused[3]);
TYPED(zes_device_state_t, uint32_t reset; uint32_t repaired);
TYPED(zes_process_state_t, uint32_t processId; uint64_t memSize; uint64_t sharedSize; uint32_t engines);
TYPED(zes_mem_properties_t, uint32_t type; uint8_t onSubdevice; uint32_t subdeviceId; uint32_t location;
      uint64_t unused[2]);
TYPED(zes_mem_state_t, uint32_t health; uint64_t free; uint64_t size);
TYPED(zes_engine_properties_t, uint32_t type; uint8_t onSubdevice; uint32_t subdeviceId);
#endif
