/* The tables through which Intel's real loader calls a driver. This needs Intel's headers. */
#include <level_zero/ze_ddi.h>
#include <level_zero/zes_ddi.h>

#include "cards.h"

#define TABLE(getter, type, ...)                                  \
    API ze_result_t getter(ze_api_version_t version, type *out) { \
        *out = (type){__VA_ARGS__};                               \
        return ZE_RESULT_SUCCESS;                                 \
    }

TABLE(zeGetGlobalProcAddrTable, ze_global_dditable_t, .pfnInit = zeInit)
TABLE(zeGetDriverProcAddrTable, ze_driver_dditable_t, .pfnGet = zeDriverGet)
TABLE(zeGetDeviceProcAddrTable, ze_device_dditable_t, .pfnGet = zeDeviceGet,
      .pfnGetProperties = zeDeviceGetProperties, .pfnGetMemoryProperties = zeDeviceGetMemoryProperties,
      .pfnPciGetPropertiesExt = zeDevicePciGetPropertiesExt)
TABLE(zeGetContextProcAddrTable, ze_context_dditable_t, .pfnCreate = zeContextCreate,
      .pfnDestroy = zeContextDestroy)
TABLE(zeGetCommandListProcAddrTable, ze_command_list_dditable_t,
      .pfnCreateImmediate = zeCommandListCreateImmediate, .pfnDestroy = zeCommandListDestroy,
      .pfnAppendMemoryCopy = zeCommandListAppendMemoryCopy)
TABLE(zeGetMemProcAddrTable, ze_mem_dditable_t, .pfnAllocDevice = zeMemAllocDevice, .pfnFree = zeMemFree)

TABLE(zesGetGlobalProcAddrTable, zes_global_dditable_t, .pfnInit = zesInit)
TABLE(zesGetDriverProcAddrTable, zes_driver_dditable_t, .pfnGet = zesDriverGet)
TABLE(zesGetDeviceProcAddrTable, zes_device_dditable_t, .pfnGet = zesDeviceGet,
      .pfnGetProperties = zesDeviceGetProperties, .pfnPciGetProperties = zesDevicePciGetProperties,
      .pfnGetState = zesDeviceGetState, .pfnProcessesGetState = zesDeviceProcessesGetState,
      .pfnEnumMemoryModules = zesDeviceEnumMemoryModules, .pfnEnumEngineGroups = zesDeviceEnumEngineGroups)
TABLE(zesGetMemoryProcAddrTable, zes_memory_dditable_t, .pfnGetProperties = zesMemoryGetProperties,
      .pfnGetState = zesMemoryGetState)
TABLE(zesGetEngineProcAddrTable, zes_engine_dditable_t, .pfnGetProperties = zesEngineGetProperties,
      .pfnGetActivity = zesEngineGetActivity)
