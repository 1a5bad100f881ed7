# Common-knowledge facts, by family. A negative within a family is hard, and one across families is easy.
kinds:
  ask: "Is {item} a kind of {group}?"
  families:
    animals:
      bird: robin sparrow eagle hawk owl crow pigeon parrot swan goose duck heron falcon finch penguin ostrich pelican raven vulture woodpecker flamingo stork canary seagull
      fish: salmon trout tuna cod herring carp sardine mackerel haddock catfish goldfish anchovy halibut shark eel swordfish minnow flounder sturgeon piranha
      insect: ant bee wasp beetle moth butterfly mosquito termite grasshopper cockroach dragonfly flea locust hornet ladybug aphid firefly cicada gnat weevil
      mammal: dog cat horse cow lion tiger wolf fox rabbit deer elephant monkey goat sheep pig zebra giraffe otter camel squirrel leopard badger gorilla hamster
    plants:
      fruit: apple banana pear peach plum cherry grape mango lemon apricot pineapple melon strawberry raspberry papaya fig kiwi blueberry nectarine tangerine guava pomegranate
      vegetable: carrot potato onion cabbage broccoli spinach lettuce celery radish turnip leek cauliflower asparagus kale beet parsnip zucchini artichoke
      tree: oak pine maple birch willow elm cedar spruce beech poplar redwood sycamore cypress fir aspen eucalyptus alder larch
      flower: rose tulip daisy lily orchid daffodil sunflower poppy carnation peony marigold jasmine dahlia hyacinth pansy petunia begonia geranium
    things:
      tool: hammer wrench screwdriver chisel pliers drill shovel rake axe spade trowel crowbar mallet hacksaw clamp sander pickaxe hoe
      vehicle: car truck bus bicycle motorcycle van tractor scooter taxi tram jeep ambulance limousine moped minivan lorry snowmobile sedan
      musical instrument: piano guitar violin flute trumpet cello clarinet harp saxophone trombone oboe banjo tuba accordion ukulele harmonica bassoon xylophone
      furniture: chair table sofa desk bed wardrobe bookcase stool dresser armchair cupboard bench couch cabinet nightstand recliner futon sideboard
      clothing: shirt jacket coat dress skirt sweater scarf sock blouse vest cardigan hoodie glove gown kimono raincoat tuxedo poncho
    materials:
      metal: iron copper gold silver zinc tin aluminium nickel platinum titanium steel bronze brass cobalt tungsten chromium
      fabric: cotton silk wool linen velvet denim satin nylon polyester tweed flannel corduroy cashmere chiffon fleece muslin
      drink: coffee tea juice milk lemonade beer wine cider soda cocoa whisky vodka espresso smoothie champagne latte
      rock: granite basalt marble limestone sandstone slate shale obsidian pumice gneiss flint quartzite schist dolomite
    pursuits:
      sport: tennis football soccer hockey rugby golf baseball basketball volleyball boxing swimming skiing rowing badminton archery wrestling cycling judo
      dance: waltz tango ballet salsa rumba polka samba foxtrot flamenco mambo jig quickstep minuet bolero
      science: physics chemistry biology geology astronomy botany zoology genetics ecology meteorology neuroscience biochemistry
      job: teacher doctor nurse lawyer plumber carpenter pilot chef farmer dentist engineer baker mechanic accountant librarian electrician architect tailor
places:
  ask: "Is {item} a city in {group}?"
  families:
    europe:
      France: Paris Lyon Marseille Bordeaux Toulouse Nantes Lille Strasbourg Grenoble Rennes Dijon Avignon
      Germany: Berlin Munich Hamburg Cologne Frankfurt Dresden Leipzig Stuttgart Bremen Bonn Nuremberg Hanover
      Italy: Rome Milan Naples Turin Venice Florence Bologna Genoa Palermo Verona Pisa Bari
      Spain: Madrid Barcelona Seville Valencia Bilbao Malaga Granada Zaragoza Alicante Salamanca Murcia Pamplona
    asia:
      Japan: Tokyo Osaka Kyoto Nagoya Sapporo Kobe Hiroshima Yokohama Fukuoka Sendai Nagasaki Nara
      China: Beijing Shanghai Shenzhen Guangzhou Wuhan Chengdu Nanjing Tianjin Hangzhou Harbin Qingdao Suzhou
      India: Delhi Mumbai Chennai Kolkata Bangalore Jaipur Pune Agra Lucknow Varanasi Bhopal Surat
    americas:
      Canada: Toronto Montreal Vancouver Ottawa Calgary Edmonton Winnipeg Saskatoon Regina Moncton
      Mexico: Guadalajara Monterrey Puebla Tijuana Cancun Oaxaca Acapulco Veracruz Chihuahua Toluca
      Brazil: Brasilia Recife Manaus Curitiba Fortaleza Campinas Belem Goiania Florianopolis Maceio
words:
  ask: "Is {item} {group}?"
  families:
    feelings:
      a pleasant feeling: joy delight pride hope gratitude relief love bliss cheer serenity affection amusement contentment elation enthusiasm happiness
      an unpleasant feeling: anger fear grief shame envy guilt dread despair disgust sorrow panic boredom anxiety regret misery frustration
    parts:
      a part of the body: elbow knee ankle wrist liver lung thumb shoulder spine kidney chin forehead hip thigh eyelid stomach
      a part of a house: roof attic cellar porch chimney ceiling hallway balcony staircase doorway basement kitchen pantry garage gutter fireplace
    times:
      a month: January February March April June July August September October November December
      a day of the week: Monday Tuesday Wednesday Thursday Friday Saturday Sunday
