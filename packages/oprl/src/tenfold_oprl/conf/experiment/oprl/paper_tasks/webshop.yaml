# @package _global_
# The paper uses WebShop's 1,000 products, which have no hub id. Download them to task.path.
task: {path: data/webshop}
model: {context: 4608}
train: {prompts: 16}
