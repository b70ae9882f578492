// Search fetches each page that it finds, to quote from it. A page opened from a folder is not allowed to fetch.
if (location.protocol === "file:") DOCUMENTATION_OPTIONS.SHOW_SEARCH_SUMMARY = false;
