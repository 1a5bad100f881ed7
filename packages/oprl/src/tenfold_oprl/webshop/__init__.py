"""WebShop (Yao et al., 2022) in process: the catalog, the pages, the reward, the environment and the task."""
